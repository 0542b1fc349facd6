"""What a fit would cost on a card that is absent: counts, and a time that is modelled from them.

`record` runs a fit on the CPU, where `trips` counts how often each loop and branch runs. `cards` compiles the
same programs for the card, `hlo` parses them, `kernels` lists what they launch, and `model` prices that.
`compiles` only checks that the main programs compile.
"""
