"""The circuit of ladder.cir, stepped in plain Python, for a machine with no ngspice."""

SECTIONS, OHMS, FARADS, STEP_S = 300, 10.0, 20e-15, 1e-12


def step(volts: list[float]) -> list[float]:
    """One backward Euler step, with the input held at 1 V."""
    k = STEP_S / (OHMS * FARADS)
    gains, offsets = [0.0], [1.0]
    for node, volt in enumerate(volts, 1):
        pivot = 1 + k * (2 if node < SECTIONS else 1) - k * gains[-1]
        gains.append(k / pivot if node < SECTIONS else 0.0)
        offsets.append((volt + k * offsets[-1]) / pivot)
    after = [0.0]
    for gain, offset in zip(gains[:0:-1], offsets[:0:-1]):
        after.append(offset + gain * after[-1])
    return after[:0:-1]


waveforms = [[0.0] * SECTIONS]
while waveforms[-1][-1] < 0.5:
    waveforms.append(step(waveforms[-1]))
print(f"delay = {(len(waveforms) - 1) * STEP_S:.4e}")
