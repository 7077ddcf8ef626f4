"""Where commands write their progress and notes."""

from rich.console import Console

# File names and labels are printed as they are, never read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
