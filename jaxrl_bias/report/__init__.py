"""From verdicts to what people read: text tables, figures and the page."""
