from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
KERNELS = ROOT / "tests" / "kernels"
DATA = ROOT / "tests" / "data"
