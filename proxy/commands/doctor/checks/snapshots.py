"""Whether a slot can be saved, and whether a restored one is worth having and safe to use."""

from proxy.commands.doctor.report import Finding, Inconclusive, Outcome, Passed, Report
from proxy.commands.doctor.server import ExaminedServer
from proxy.llama.client import Refused

_RESTORED_TOKENS = 256


async def saving_obstacle(server: ExaminedServer) -> Refused | None:
    """Tries to save a slot to a file, and returns the server's refusal, or None if the save works.

    Only a real save shows whether a multimodal projector or a read-only folder prevents saving.
    """
    await server.overwrite(server.slots[0])
    try:
        await server.save(server.slots[0])
    except Refused as refusal:
        return refusal
    return None


def _blames_projector(obstacle: Refused | None) -> bool:
    return obstacle is not None and "multimodal" in obstacle.message


async def no_slot_saving(server: ExaminedServer, _: Report) -> Outcome:
    obstacle = await saving_obstacle(server)
    if obstacle is None:
        return Passed("no-slot-saving", "A slot was saved to a file.")
    if _blames_projector(obstacle):
        return Passed("no-slot-saving", "The server has a --slot-save-path.")
    summary = f"A conversation that loses its slot cannot be kept on disk. Saving answered: {obstacle}"
    fix = "--slot-save-path DIR, with a folder that exists, has room, and that the server may write to."
    return Finding("no-slot-saving", "slow", summary, fix, {"status": obstacle.status})


async def mmproj_blocks_saving(server: ExaminedServer, _: Report) -> Outcome:
    obstacle = await saving_obstacle(server)
    if obstacle and _blames_projector(obstacle):
        summary = f"The loaded projector turns off save and restore, even for text. Saving answered: {obstacle}"
        fix = "Upgrade to llama.cpp b11434 or later. If you send no images, drop --mmproj; with -hf, add --no-mmproj."
        return Finding("mmproj-blocks-saving", "slow", summary, fix, {"status": obstacle.status})
    if not any(server.props.get("modalities", {}).values()):
        return Passed("mmproj-blocks-saving", "No projector is loaded.")
    if obstacle:
        raise Inconclusive("a projector is loaded, but its effect shows only with a working --slot-save-path")
    return Passed("mmproj-blocks-saving", "A slot was saved with a projector loaded.")


async def restore_useless(server: ExaminedServer, report: Report) -> Outcome:
    prompt = await _save_a_prompt(server, report)
    await server.restore(server.slots[0])
    reused = (await server.prefill(prompt + server.prompt(8), server.slots[0])).reused_tokens
    measurement = {"saved_tokens": len(prompt), "reused_tokens": reused}
    summary = f"A prompt that continues a restored slot reused {reused} of its {len(prompt)} tokens."
    if reused >= len(prompt) // 2:
        return Passed("restore-useless", summary, measurement)
    fix = "This build cannot reuse a saved sliding window by itself. The proxy mends such files, given --slot-dir."
    return Finding("restore-useless", "slow", f"A restore succeeds and saves no work. {summary}", fix, measurement)


async def stale_checkpoints(server: ExaminedServer, report: Report) -> Outcome:
    """Tests whether a slot restored from a file wrongly reuses a checkpoint left by its previous prompt.

    It restores a slot twice, and each time sends a prompt that makes the server go back a few tokens: first with no old
    checkpoints, and then after another prompt has left one that could be used. Returns the outcome to report.
    """
    slot = server.slots[0]
    saved = await _save_a_prompt(server, report)
    shared = len(saved) - 16
    rewound = saved[:shared] + server.prompt(8)
    await server.restore(slot)
    clean = await server.ask(rewound, slot)
    if clean.reused_tokens >= shared:
        return Passed("stale-checkpoints", "The model rewinds without checkpoints.")
    if server.may_speculate:
        raise Inconclusive("the server may have a draft model, and a stale checkpoint could then crash it")
    await server.prefill(server.prompt(shared - 16), slot, cold=True)
    await server.restore(slot, drop_checkpoints=False)
    stale = await server.ask(rewound, slot)
    await server.overwrite(slot)
    if stale.reused_tokens <= clean.reused_tokens:
        return Passed("stale-checkpoints", "A restored slot did not use the checkpoint of the prompt before it.")
    moved = stale.distance(clean) if stale.is_finite and clean.is_finite else None
    summary = (
        f"A restored slot rolled back to another conversation's checkpoint, and reported {stale.reused_tokens} "
        "tokens as reused." + ("" if moved is None else f" Log-probabilities moved by {moved:.2f}.")
    )
    fix = (
        "Upgrade to llama.cpp b11434 or later. Until then, precede every restore with a one-token request with "
        "cache_prompt: false, and an erase."
    )
    measurement = {"reused_tokens": stale.reused_tokens, "logprob_difference": moved}
    return Finding("stale-checkpoints", "wrong-answers", summary, fix, measurement)


async def _save_a_prompt(server: ExaminedServer, report: Report) -> list[int]:
    if not (report.has_passed("no-slot-saving") and report.has_passed("mmproj-blocks-saving")):
        raise Inconclusive("the server cannot save a slot")
    prompt = server.prompt(min(_RESTORED_TOKENS, server.context - 16))
    await server.prefill(prompt, server.slots[0], cold=True)
    await server.save(server.slots[0])
    return prompt
