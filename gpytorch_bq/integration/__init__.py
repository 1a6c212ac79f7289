"""`integrate` and its ask/tell loop."""

from gpytorch_bq.integration.call import integrate
from gpytorch_bq.integration.evaluation import EvaluationError, Interrupted
from gpytorch_bq.integration.loop import Integrator
from gpytorch_bq.integration.result import IntegrationResult, IntegrationWarning

__all__ = [
    "EvaluationError",
    "IntegrationResult",
    "IntegrationWarning",
    "Integrator",
    "Interrupted",
    "integrate",
]
