"""Runs every check against one server."""

import asyncio
from collections.abc import Awaitable, Callable

from rich.progress import Progress

from proxy.commands.doctor.checks import batches, logits, slots, snapshots, swaps
from proxy.commands.doctor.report import Inconclusive, NotChecked, Outcome, Report
from proxy.commands.doctor.server import ExaminedServer
from proxy.llama.client import Refused, Unreachable

# The order matters: later checks read earlier outcomes, and non-finite logits can spoil whatever follows them.
CHECKS: dict[str, Callable[[ExaminedServer, Report], Awaitable[Outcome]]] = {
    "single-slot": slots.single_slot,
    "split-batches": batches.split_batches,
    "idle-slots-cleared": slots.idle_slots_cleared,
    "shared-pool": slots.shared_pool,
    "no-slot-saving": snapshots.no_slot_saving,
    "mmproj-blocks-saving": snapshots.mmproj_blocks_saving,
    "restore-useless": snapshots.restore_useless,
    "stale-checkpoints": snapshots.stale_checkpoints,
    "slow-cache-update": swaps.slow_cache_update,
    "non-finite-logits": logits.non_finite_logits,
}
STEP_TIMEOUT_S = 600


async def check_up(server: ExaminedServer, progress: Progress) -> Report:
    report, lost = Report(), None
    bar = progress.add_task("", total=len(CHECKS))
    for name, check in CHECKS.items():
        progress.update(bar, description=name)
        try:
            if lost:
                raise Inconclusive(lost)
            async with asyncio.timeout(STEP_TIMEOUT_S):
                report.add(await check(server, report))
        except Inconclusive as reason:
            report.add(NotChecked(name, str(reason)))
        except Refused as refusal:
            report.add(NotChecked(name, f"the server answered {refusal}"))
        except (KeyError, IndexError, TypeError) as error:
            report.add(NotChecked(name, f"the server's reply had an unknown form ({error!r})"))
        except (Unreachable, TimeoutError):
            lost = f"the server stopped answering during {name}"
            report.add(NotChecked(name, lost))
        progress.advance(bar)
    if not lost:
        await server.discharge()
    return report
