"""The Python that runs in a browser tab. `import pyweb` imports `api` from here, so this file imports nothing."""
