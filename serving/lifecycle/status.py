"""What a backend shows of itself."""

import msgspec

from serving import schemas
from serving.lifecycle.backend import Backend
from serving.lifecycle.controller import Machine
from serving.lifecycle.operations import ROLLOUTS
from serving.revisions import Revision
from settings.backend import BackendSettings


def status_of(backend: Backend) -> schemas.Backend:
    def view(revision: Revision | None) -> schemas.Version | None:
        version = revision and backend.registry.get(revision.model)
        return schemas.Version.of(version) if version else None

    machine = backend.machine
    with machine.lock:
        pool, described = machine.pool, machine.description
        places = [placed for slot in pool.slots if (placed := slot.placed) and pool.serving]
        return schemas.Backend(
            id=backend.id,
            state=machine.state.value,
            ready=machine.ready,
            model=view(backend.active),
            candidate=view(backend.candidate()) if backend.active.ran else None,
            previous=view(backend.previous()),
            rollout=_rollout(machine),
            device=", ".join(dict.fromkeys(each.device for each in places)) or None,
            device_reason="; ".join(dict.fromkeys(each.reason for each in places)) or None,
            workers=[
                schemas.Worker(process.pid, slot.state, each.revision.model, slot.device, process.node)
                for each in machine.pools()
                for slot in each.slots
                if (process := slot.process) and process.alive and process.pid
            ],
            last_error=machine.last_error,
            settings=BackendSettings.parse(backend.active.settings).model_dump(),
            task=described.task if described else None,
            inputs=described.inputs if described else [],
            outputs=described.outputs if described else [],
            queue=sum(each.queue.waiting for each in machine.pools()),
            facts=described.facts if described else {},
            batch_sizes=pool.batch_sizes(),
            startup=pool.startup(),
        )


def _rollout(machine: Machine) -> schemas.Rollout:
    rollout, operation = machine.rollout, machine.operation
    if operation and operation.kind in ROLLOUTS:
        rollout = (
            operation.outcome() if operation.error and not machine.plan else operation.rollout("in_progress")
        )
    elif machine.plan:
        rollout = msgspec.structs.replace(rollout, status=machine.plan.mode)
    return msgspec.structs.replace(rollout, trial=machine.trial.view() if machine.trial else None)
