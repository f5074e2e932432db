// Decodes audio files and records from the microphone. A browser does both only on a page's main thread.

/** The longest recording. It ends by itself then, so that a forgotten microphone does not fill the memory. */
export const MAX_RECORDING_MINUTES = 120;

/**
 * @param {Uint8Array} bytes a file's, which this takes over
 * @param {number} rate
 * @returns {Promise<Float32Array>} the mean of its channels, at that rate
 */
export async function decode(bytes, rate) {
  const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(bytes.buffer);
  const mono = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const samples = sound.getChannelData(channel);
    for (let i = 0; i < mono.length; i++) mono[i] += samples[i] / sound.numberOfChannels;
  }
  return mono;
}

/** `decode` for a worker, whose page must pass the message to `decodeForWorker`. */
export function decodeInPage(bytes, rate) {
  const { port1, port2 } = new MessageChannel();
  postMessage({ type: "audio", bytes, rate, port: port2 }, [bytes.buffer, port2]);
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }) => {
      port1.close();
      if (data.samples) resolve(data.samples);
      else reject(new Error(data.problem));
    };
  });
}

export function decodeForWorker({ bytes, rate, port }) {
  decode(bytes, rate).then(
    (samples) => port.postMessage({ samples }, [samples.buffer]),
    (error) => port.postMessage({ problem: error.message }),
  );
}

const REFUSALS = {
  NotAllowedError: "The microphone is blocked; allow it for this site in the browser's settings.",
  NotFoundError: "There is no microphone; connect one, and try again.",
};

/**
 * Starts to record. The microphone is released when the recording ends, as it also does if it is unplugged.
 * @param {(clock: string) => void} onTick told the time so far, such as "1:05"
 * @returns {Promise<{stop: () => void, file: Promise<File>}>}
 */
export async function record(onTick, minutes = MAX_RECORDING_MINUTES) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(({ name, message }) => {
    throw new Error(REFUSALS[name] ?? `The microphone did not start (${message}); close what else is using it.`);
  });
  const [recorder, parts, started] = [new MediaRecorder(stream), [], Date.now()];
  const stop = () => recorder.stop();
  const tick = () => {
    const seconds = Math.floor((Date.now() - started) / 1000);
    onTick(`${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`);
    if (seconds >= minutes * 60) stop();
  };
  const timer = setInterval(tick, 1000);
  recorder.ondataavailable = ({ data }) => parts.push(data);
  const file = new Promise((resolve) => (recorder.onstop = resolve)).then(() => {
    clearInterval(timer);
    stream.getTracks().forEach((track) => track.stop());
    const [type] = (parts[0]?.type || "audio/webm").split(";");
    return new File(parts, `recording.${type.split("/")[1]}`, { type });
  });
  recorder.start();
  tick();
  return { stop, file };
}
