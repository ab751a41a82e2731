"""Every tolerance of the suite, as a share of the largest value compared."""

EXACT = 0.0
FP32 = 3e-5  # another order of summation
GRADIENT = 2e-4  # fp32 gradients against float64
UPDATE = 1e-3  # the change in the weights after a few Adam steps, by norm
STORED = 2e-4  # against values from another machine or library version
SHIFTED = 1e-3  # a tuned model whose twins were shifted to round well, against the same as it was trained
FP16 = 1e-2  # a whole model in fp16 against fp32
BF16 = 8e-2
DIFFERENT = 1e-2  # the least by which a control must differ


def distance(found, expected):
    assert found.shape == expected.shape
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return ((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()


def assert_same(found, expected, tolerance=FP32, name=""):
    assert distance(found, expected) <= tolerance, f"{name} differs by {distance(found, expected):.2e}"


def assert_differs(found, expected, least=DIFFERENT):
    assert distance(found, expected) > least, f"the control differs by only {distance(found, expected):.2e}"
