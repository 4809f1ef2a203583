"""A vLLM platform plugin that selects the Triton-free runner on x86 too."""


def register():
    return f"{__name__}.StandalonePlatform"


def __getattr__(name):
    """vLLM calls `register` while its platforms are still being imported."""
    if name != "StandalonePlatform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    return type(
        name, (CpuPlatform,), {"uses_standalone_cpu_model_runner": classmethod(lambda cls: True)}
    )
