"""`python -m isoline.entrypoints.openai.api_server` is `isoline serve`."""

from isoline.__main__ import main

if __name__ == "__main__":
    main("serve")
