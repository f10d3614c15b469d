"""The dialect of the `openai` package, vLLM-Omni and SGLang, as a translation onto the same jobs."""
