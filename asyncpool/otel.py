"""One OpenTelemetry span for each attempt."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from asyncpool._base.carried import JOB_ID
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

    @contextmanager
    def traced(attempt: Attempt) -> Iterator[None]:
        with tracer.start_as_current_span(
            attempt.name,
            attributes={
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
        undo.callback(pool.add_propagator(_save_context, _restored_context))
    return undo.close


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
