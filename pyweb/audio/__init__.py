"""Sound for speech models: reading it, cutting it into windows, its spectrogram, and subtitles."""
