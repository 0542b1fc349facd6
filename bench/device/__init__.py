"""Everything that depends on the device, in a run that suits a short stay on a card.

`parts` says what is measured, `runner` keeps it within its time, and `report` saves the figures.
"""
