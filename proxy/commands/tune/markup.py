"""The tokens that a model's chat template puts around a reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from policies.prompts.tokens import common_prefix, pack
from proxy.llama.client import Llama

_WORDS = ("Alpha", "Bravo", "Charlie")
_MIN_REPLY_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Markup:
    before_reply: list[int]
    after_reply: list[int]
    enders: frozenset[int]  # with which the model can end a reply

    @classmethod
    async def read(cls, llama: Llama) -> Self:
        roles = ("user", "assistant", "user")
        chat = {"messages": [{"role": role, "content": word} for role, word in zip(roles, _WORDS, strict=True)]}
        text = await llama.render(chat)
        before, _, after = text.rpartition(_WORDS[2])[0].rpartition(_WORDS[0])[2].rpartition(_WORDS[1])
        opening, closing = [await llama.tokenize(each or "\n", add_special=False) for each in (before, after)]
        # The server names the tokens that end a reply only as the biases that `ignore_eos` sets.
        reply = await llama.post("/completion", {"prompt": opening, "n_predict": 1, "id_slot": 0, "ignore_eos": True})
        biases = reply.get("generation_settings", {}).get("logit_bias", [])
        return cls(opening, closing, frozenset({closing[0], *(bias["token"] for bias in biases)}))

    def find_replies(self, tokens: Sequence[int]) -> Iterator[range]:
        """Yields the range of token positions of each assistant reply in a tokenized conversation.

        Very short replies are left out.
        """
        parting = common_prefix(pack(self.before_reply), pack(self.after_reply))
        header = "".join(map(chr, self.before_reply[max(0, parting - 1) : parting + 1]))  # it names the role
        text, end = "".join(map(chr, tokens)), 0
        while header and (found := text.find(header, end)) >= 0:
            start = found + len(header)
            end = next((at for at in range(start, len(tokens)) if tokens[at] in self.enders), len(tokens))
            if end - start >= _MIN_REPLY_TOKENS:
                yield range(start, end)
