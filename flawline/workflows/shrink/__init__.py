"""The search for a faster architecture within an accuracy budget."""

DEFAULT_MINUTES = 30
DEFAULT_BUDGET = 1  # points of mAP50 and of mAP50-95
LATENCY_BACKENDS = ("tensorrt", "openvino")
