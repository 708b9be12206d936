"""One OpenTelemetry span for each attempt, and one for each submit of a durable job."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from asyncpool._base.durable import JOB_ID
from asyncpool._base.extras import needs_extra
from asyncpool._base.hooks import Attempt, ObservablePool, PropagatingApp, outcome_of

with needs_extra("otel", "asyncpool.otel"):
    from opentelemetry import context, propagate, trace


def instrument(
    pool: ObservablePool | PropagatingApp, *, tracer_provider: trace.TracerProvider | None = None
) -> Callable[[], None]:
    """Trace the attempts of a `Pool` or an `App` as children of their submitters' spans.

    An app needs this where it submits as well as where it works. Returns an undo.
    """
    tracer = trace.get_tracer("asyncpool", tracer_provider=tracer_provider)
    is_app = isinstance(pool, PropagatingApp)

    @contextmanager
    def traced_submit(job: Any) -> Iterator[None]:
        ours = {"asyncpool.pool": pool.name, "asyncpool.job_id": job.id}
        attributes = ours | _messaging("send", job.lane, job.id)
        with tracer.start_as_current_span(
            f"send {job.name}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_attribute("error.type", _full_name(type(error)))
                raise

    @contextmanager
    def traced(attempt: Attempt) -> Iterator[None]:
        with tracer.start_as_current_span(
            attempt.name,
            kind=trace.SpanKind.CONSUMER if is_app else trace.SpanKind.INTERNAL,
            attributes={
                **(_messaging("process", attempt.lane, JOB_ID.get() or "") if is_app else {}),
                "asyncpool.pool": attempt.pool,
                "asyncpool.lane": attempt.lane,
                "asyncpool.priority": attempt.priority,
                "asyncpool.attempt": attempt.number,
                "asyncpool.wait": attempt.wait,
            },
        ) as span:
            if (job_id := JOB_ID.get()) is not None:
                span.set_attribute("asyncpool.job_id", job_id)
            try:
                yield
            except BaseException as error:
                span.set_attribute("asyncpool.outcome", outcome := outcome_of(error))
                if outcome in ("failed", "timed_out"):  # the rest are no fault of the job's
                    span.set_attribute("error.type", _full_name(type(error)))
                    raise
            else:
                span.set_attribute("asyncpool.outcome", outcome_of(None))

    undo = ExitStack()
    undo.callback(pool.add_wrapper(traced))
    if isinstance(pool, PropagatingApp):
        undo.callback(pool.add_submit_wrapper(traced_submit))
        undo.callback(pool.add_propagator(_save_context, _restored_context))
    return undo.close


def _messaging(operation: str, lane: str, job_id: str) -> dict[str, str]:
    """The attributes of OpenTelemetry's conventions for messaging."""
    return {
        "messaging.system": "asyncpool",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": lane,
        "messaging.message.id": job_id,
    }


def _save_context() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


@contextmanager
def _restored_context(headers: Mapping[str, str]) -> Iterator[None]:
    """A job that brings no trace begins one, and does not join its worker's."""
    token = context.attach(propagate.extract(headers, context.Context()))
    try:
        yield
    finally:
        context.detach(token)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
