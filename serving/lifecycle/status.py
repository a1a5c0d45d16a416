"""What a backend shows of itself."""

from msgspec.structs import replace

from serving import schemas
from serving.lifecycle.controller import Controller
from serving.lifecycle.operations import ROLLOUT_KINDS
from serving.pool.pool import Pool, settings_of
from serving.revisions import Revision
from storage.registry import Registry


def status_of(
    id: str, controller: Controller, registry: Registry, candidate: Revision | None, previous: Revision | None
) -> schemas.Backend:
    def version_of(revision: Revision | None) -> schemas.Version | None:
        version = registry.get(revision.model) if revision else None
        return schemas.Version.of(version) if version else None

    active, pool, model = controller.history[-1], controller.active, controller.description
    places = [replica.placed for replica in pool.replicas if replica.placed and pool.serving]
    safeguards = controller.safeguards
    checks = controller.operation.checks if controller.operation else None
    return schemas.Backend(
        id=id,
        state=controller.state.value,
        ready=controller.ready,
        model=version_of(active),
        candidate=version_of(candidate),
        previous=version_of(previous),
        rollout=_rollout(controller),
        last_restart=_last_restart(controller),
        device=", ".join(dict.fromkeys(place.device for place in places)) or None,
        device_reason="; ".join(dict.fromkeys(place.reason for place in places)) or None,
        workers=workers_of(controller),
        last_error=controller.last_error,
        settings=settings_of(active).model_dump(),
        given_settings=active.settings,
        task=model.task if model else None,
        inputs=model.inputs if model else [],
        outputs=model.outputs if model else [],
        queue=sum(pool.queue.waiting for pool in controller.pools()),
        facts=model.facts if model else {},
        applies_distro=model.applies_distro if model else None,
        batch_sizes=pool.batch_sizes(),
        startup=pool.startup,
        policy=schemas.Policy(**safeguards.policy.model_dump()),
        evaluation=safeguards.labelled.status() if safeguards.labelled else None,
        sample=safeguards.sample.count(),
        progress=checks.progress if checks else None,
    )


def workers_of(controller: Controller) -> list[schemas.Worker]:
    return [worker for pool in controller.pools() for worker in _workers(pool)]


def _workers(pool: Pool) -> list[schemas.Worker]:
    workers = []
    for replica in pool.replicas:
        process = replica.process
        if process and process.alive and process.pid:
            device = replica.placed.device if replica.placed else None
            use = process.memory()
            memory = use.resident if use else None
            workers.append(
                schemas.Worker(process.pid, replica.state, pool.revision.model, device, process.node, memory)
            )
    return workers


def _last_restart(controller: Controller) -> schemas.Rollout | None:
    operation = controller.operation
    if not operation or operation.kind != "restart":
        return controller.last_restart
    if operation.error:
        return operation.rollout()
    return replace(operation.rollout(), status="in_progress")


def _rollout(controller: Controller) -> schemas.Rollout:
    operation, rollout = controller.operation, controller.rollout
    if operation and operation.kind in ROLLOUT_KINDS:
        rollout = operation.rollout()
        if controller.plan or not operation.error:
            rollout = replace(rollout, status="in_progress", reason=operation.summary)
    elif controller.plan:
        rollout = replace(rollout, status=controller.plan.mode)
    return replace(rollout, trial=controller.trial.status() if controller.trial else None)
