"""The diagnostic ladder (Appendix K): does exposure shape the code, and the code then hold the policy?"""

from .agent import diagnose_agent
from .measurements import Steps, measure
from .rungs import Check, Rules, Verdict, climb
from .tied import diagnose_tied

__all__ = ["Check", "Rules", "Steps", "Verdict", "climb", "diagnose_agent", "diagnose_tied", "measure"]
