"""The parts of llama-server's replies that the proxy reads. A field with a default is one that some builds lack."""

from msgspec import Struct


class GenerationSettings(Struct):
    n_ctx: int = 0


class Props(Struct):
    role: str | None = None
    total_slots: int | None = None
    default_generation_settings: GenerationSettings | None = None
    endpoint_slots: bool = True
    is_sleeping: bool = False
    modalities: dict[str, bool] | None = None
    media_marker: str | None = None
    model_alias: str | None = None
    model_path: str | None = None
    chat_template: str | None = None
    chat_template_tool_use: str | None = None
    chat_template_caps: dict[str, object] = {}
    build_info: str | None = None
    max_instances: int = 0  # how many models a router keeps loaded
    models_autoload: bool = True

    @property
    def identity(self) -> list[str | None]:
        return [self.model_path, self.chat_template, self.chat_template_tool_use, self.build_info]


class ModelStatus(Struct):
    value: str = ""
    args: list[str] = []


class Model(Struct):
    id: str
    aliases: list[str] | None = None
    status: ModelStatus | str | None = None  # only a router gives an object

    @property
    def router_status(self) -> ModelStatus:
        return self.status if isinstance(self.status, ModelStatus) else ModelStatus()


class Models(Struct):
    data: list[Model]


class Adapter(Struct):
    path: str
    scale: float


class Slot(Struct):
    is_processing: bool
    id_task: int | None = None
    n_prompt_tokens: int | None = None
    speculative: bool = False
    next_token: object = None  # changes with every generated token


class Progress(Struct):
    cache: int
    processed: int


class Timings(Struct):
    cache_n: int = 0
    prompt_n: int = 0
    prompt_ms: float = 0.0
    predicted_n: int = 0
    predicted_ms: float = 0.0
    draft_n: int = 0
    draft_n_accepted: int = 0
    save_ms: float = 0.0
    restore_ms: float = 0.0


class Logprob(Struct):
    id: int
    logprob: float | None = None  # None is NaN
    top_logprobs: list["Logprob"] = []


class Completion(Struct):
    """A whole reply, or one event of a stream."""

    stop: bool = False
    id_slot: int = -1
    tokens: list[int] = []
    timings: Timings | None = None
    prompt_progress: Progress | None = None
    completion_probabilities: list[Logprob] = []


class SlotAction(Struct):
    timings: Timings | None = None
    n_erased: int = 0
    n_saved: int = 0
    n_written: int = 0
    n_restored: int = 0
    n_read: int = 0


class Rendering(Struct):
    prompt: str


class Tokenized(Struct):
    tokens: list[int]


class Detokenized(Struct):
    content: str


class TokenCount(Struct):
    input_tokens: int
