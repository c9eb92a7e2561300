"""What is stored about snapshots."""

from dataclasses import dataclass
from enum import StrEnum

from policies.prompts.tokens import Tokens

NAME_PREFIX = "usher-"  # starts the name of every file that the proxy has the server write
BUDGET_PERIOD_S = 24 * 3600
Logprobs = dict[int, float]  # by token


class Kind(StrEnum):
    SHARED = "shared"  # a prefix of several conversations
    CONVERSATION = "conversation"
    # The start of a prompt that may never come. Such files are dropped first. The value "rung" is in stored records.
    SPARE = "rung"


@dataclass(frozen=True, slots=True)
class Reference:
    """What the server computed for one more token after a snapshot; see `policies.cache.references`."""

    token: int
    logprobs: Logprobs
    is_alike: bool = False  # noted with its tokens in the same cells as after a restore, and no other request running


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    name: str
    scope: str  # "namespace/key/LoRA": nothing is restored across scopes
    tokens: Tokens
    kind: Kind
    held_tokens: int  # more than `tokens` if the file also holds a reply
    size_bytes: int
    used_at: float
    reference: Reference | None = None
    conversation_id: int | None = None
    is_indexed: bool = True  # False where the proxy cannot see the server's folder
    extra_bytes: int = 0  # the size of the extra files that a fork of llama.cpp writes beside it

    @property
    def disk_bytes(self) -> int:
        return self.size_bytes + self.extra_bytes

    @property
    def namespace(self) -> str:
        return self.scope.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Acceptance:
    """The tokens of recent replies, and how many of them were drafts that the model accepted."""

    tokens: float = 0.0
    accepted: float = 0.0


@dataclass(frozen=True, slots=True)
class Drafts:
    """How well speculation has worked; see `policies.cache.drafts`."""

    computed: Acceptance = Acceptance()  # replies to prompts that the server computed whole
    restored: Acceptance = Acceptance()  # replies to prompts that began with a restored file


@dataclass(frozen=True, slots=True)
class StoredModel:
    """One model under one set of settings. Its snapshots carry its namespace."""

    namespace: str
    identity: str
    fingerprint: Logprobs
    settings: str | None  # the server settings that change the cached state; None if they are not known
    # A snapshot's fixed bytes and its bytes per token. Set once a file with a padded window has passed its test.
    proven_window: tuple[float, float] | None = None
    name: str = ""  # the model's name as shown to people
    seconds_per_prompt_token: float | None = None  # the prefill speed when it last saved a snapshot
    drafts: Drafts = Drafts()
