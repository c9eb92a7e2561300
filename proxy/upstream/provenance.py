"""Establishes which files a server's state comes from, so that a snapshot is used only with the files that made it.

No probe can do this: new weights may differ from the old in one token that the probe does not hold.
"""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy.llama.model_files import LocalServer, ModelFile, loaded_files
from proxy.llama.replies import Adapter, Props
from proxy.llama.server_command import Invocation
from proxy.storage.labels import Labels


class Unproven(Exception):
    """The proxy cannot tell what the server has loaded. The message says why."""


@dataclass(frozen=True, slots=True)
class Provenance:
    """The files that a server has loaded, and the labels that identify their content.

    The default has a random label that matches no other, so its snapshots serve only the connection that made them.
    """

    labels: Sequence[str] = field(default_factory=lambda: [uuid.uuid4().hex])
    files: Sequence[ModelFile] = ()

    async def still_holds(self) -> bool:
        """Tells whether all the model files that a server has loaded are still unchanged on disk.

        A server maps its weights into memory, so a write to a file can change them while the server runs.
        """
        return not self.files or await asyncio.to_thread(lambda: all(file.is_unchanged() for file in self.files))


async def establish(
    labels: Labels,
    props: Props,
    adapters: Sequence[Adapter],
    process: LocalServer | None,
    *,
    words: Sequence[str] = (),
    is_fresh: bool,
) -> Provenance:
    """Returns the files (weights, adapters, build) that a server has loaded, with labels that identify their content.

    Raises Unproven if a file cannot be seen, or may be newer than what the server has loaded.

    Where the server's process cannot be seen, `words` is what is known of its command. A file then counts as loaded if
    the server `is_fresh`, having run no task yet, or if the file has not changed since it last counted as loaded.
    """
    invocation, build = (process.invocation, process.build) if process else (Invocation(words, {}), ())

    def look() -> tuple[list[ModelFile], list[ModelFile]]:
        if not props.model_path:
            raise FileNotFoundError("the server does not name its file")
        has_projector = any((props.modalities or {}).values())
        paths = loaded_files(props.model_path, [a.path for a in adapters], invocation, has_projector=has_projector)
        if missing := [path for path in paths if not path.is_file()]:
            raise FileNotFoundError(f"there is no file {missing[0]}")
        files = [ModelFile.at(path.absolute()) for path in (*paths, *build)]
        return files, [file for file in files if process and not file.is_older_than(process.started_at)]

    try:
        files, newer = await asyncio.to_thread(look)
    except OSError as error:
        raise Unproven(f"the proxy cannot see the model's files: {error}") from None
    if process is None and not is_fresh:
        newer = [file for file in files if not await labels.is_known(file)]
    if newer:
        raise Unproven(f"{newer[0].path} may have changed since the server loaded it; restart the server")
    # The build's files are not watched: a new build does not change a running server, as new weights can.
    return Provenance(await labels.of(files), [file for file in files if file.path not in build])
