"""Say what is wrong with a run, where, and what to try."""

from gradvitals.tracking.diagnosis.engine import KINDS, Rule, diagnose
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData
from gradvitals.tracking.diagnosis.finding import Finding, Severity
from gradvitals.tracking.diagnosis.verdict import Diagnosis

__all__ = [
    "KINDS",
    "Diagnosis",
    "Evidence",
    "Finding",
    "MissingData",
    "Rule",
    "Severity",
    "diagnose",
]
