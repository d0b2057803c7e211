"""How often `gradvitals.diagnose` names a planted fault, and how often it alarms without one."""
