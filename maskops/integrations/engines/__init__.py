"""Plugins for vLLM and SGLang. MASKOPS_ENGINE turns them on."""
