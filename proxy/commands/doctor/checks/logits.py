"""Whether the model's logits are numbers. When they are not, the server answers 200 and repeats one token."""

from proxy.commands.doctor.report import Finding, Outcome, Passed, Report
from proxy.commands.doctor.server import ExaminedServer

# Control tokens sit at either end of a vocabulary. They are the least trained, and agents' prompts are full of them.
_VOCABULARY_END = 320


async def non_finite_logits(server: ExaminedServer, _: Report) -> Outcome:
    slots = server.slots
    failed = [slot for slot in slots if not await _is_finite(server, server.prompt(48), slot)]
    if failed:
        summary = f"Ordinary text gave non-finite logits in {len(failed)} of {len(slots)} slots."
        fix = (
            "Restart the server: the bad state can outlive a request. If it returns, try -fa off, then -ctk f16 "
            "-ctv f16, then -ngl 0, to tell the back end from a damaged model file. `usher doctor --soak` gives a rate."
        )
        return Finding("non-finite-logits", "wrong-answers", summary, fix, {"failed_slots": failed})
    size = (await server.llama.get("/v1/models"))["data"][0]["meta"]["n_vocab"]
    count = min(_VOCABULARY_END, size // 2, server.context - 8)
    for first in (0, size - count):
        if not await _is_finite(server, list(range(first, first + count)), slots[0]):
            summary = (
                f"Ordinary text is fine, but a prompt of tokens {first} to {first + count - 1} gave non-finite logits."
            )
            fix = "Download or convert the model again. Restart the server now: the bad state can outlive a request."
            measurement = {"first_token": first, "last_token": first + count - 1}
            return Finding("non-finite-logits", "wrong-answers", summary, fix, measurement)
    summary = f"Logits were finite for text in every slot, and for the first and last {count} tokens of the vocabulary."
    return Passed("non-finite-logits", summary, {"prompts": len(slots) + 2})


async def _is_finite(server: ExaminedServer, tokens: list[int], slot: int) -> bool:
    return (await server.ask(tokens, slot, cold=True)).is_finite
