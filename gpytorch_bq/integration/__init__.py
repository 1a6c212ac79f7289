"""`integrate`, `evidence` and their ask/tell loop."""

from gpytorch_bq.integration.evaluation import EvaluationError, Interrupted
from gpytorch_bq.integration.evidence import EvidenceEstimator, evidence
from gpytorch_bq.integration.integrator import Integrator, integrate
from gpytorch_bq.integration.result import EvidenceResult, IntegrationResult, IntegrationWarning

__all__ = [
    "EvaluationError",
    "EvidenceEstimator",
    "EvidenceResult",
    "IntegrationResult",
    "IntegrationWarning",
    "Integrator",
    "Interrupted",
    "evidence",
    "integrate",
]
