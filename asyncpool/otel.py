"""One OpenTelemetry span for each attempt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncpool._base.extras import needs_extra
from asyncpool._base.hooks import Attempt, ObservablePool, outcome_of

with needs_extra("otel", "asyncpool.otel"):
    from opentelemetry import trace


def instrument(
    pool: ObservablePool, *, tracer_provider: trace.TracerProvider | None = None
) -> Callable[[], None]:
    """Trace the pool's attempts as children of their submitters' spans. Returns an undo."""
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
            try:
                yield
            except BaseException as error:
                span.set_attribute("asyncpool.outcome", outcome := outcome_of(error))
                if outcome in ("failed", "timed_out"):  # the rest are no fault of the job's
                    span.set_attribute("error.type", _full_name(type(error)))
                    raise
            else:
                span.set_attribute("asyncpool.outcome", outcome_of(None))

    return pool.add_wrapper(traced)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
