"""The Python that runs in a browser tab. `import pyweb` imports `expose` from here, so this file imports nothing."""
