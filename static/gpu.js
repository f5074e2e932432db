// A WebGPU device for pyweb/host/browser/device.py. It lives in JavaScript because a call from Python costs
// ten times the WebGPU call it makes. It knows buffers and dispatches, and nothing of models.

const SMALL_READ = 16 << 10;
const SMALL_READS_AT_ONCE = 4;
const MATRIX_FEATURES = ["shader-f16", "chromium-experimental-subgroup-matrix"];
const RAISED_LIMITS = ["maxStorageBufferBindingSize", "maxBufferSize", "maxComputeWorkgroupStorageSize"];

/** @param {boolean} features Whether to go beyond WebGPU's default limits and features. */
export async function openDevice(features) {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new Error("this browser offers no WebGPU adapter; use a current browser, over https or on localhost");
  }
  const subgroups =
    features && adapter.features.has("subgroups") && navigator.gpu.wgslLanguageFeatures.has("subgroup_id");
  const timestamps = features && adapter.features.has("timestamp-query");
  const matrixUnits = subgroups && hasMatrixUnits(adapter);
  const wanted = [subgroups && "subgroups", timestamps && "timestamp-query", matrixUnits && MATRIX_FEATURES];
  const device = await adapter.requestDevice({
    requiredFeatures: wanted.filter(Boolean).flat(),
    requiredLimits: Object.fromEntries(features ? RAISED_LIMITS.map((name) => [name, adapter.limits[name]]) : []),
  });
  const { vendor, architecture, description, isFallbackAdapter, subgroupMinSize } = adapter.info;
  const name = description || `${vendor} ${architecture}`.trim() || "WebGPU";
  return new Device(device, {
    adapter: name,
    kind: isFallbackAdapter || /swiftshader|llvmpipe/i.test(name) ? "software" : "hardware",
    subgroup_size: subgroups ? subgroupMinSize : 0,
    matrix_units: matrixUnits,
    timestamps,
    binding_bytes: Math.min(device.limits.maxStorageBufferBindingSize, device.limits.maxBufferSize),
    workgroup_bytes: device.limits.maxComputeWorkgroupStorageSize,
  });
}

function hasMatrixUnits({ features, info }) {
  const fits = ({ componentType, resultComponentType, M, N, K }) =>
    componentType === "f16" && resultComponentType === "f32" && M === 16 && N === 16 && K === 16;
  const offered = MATRIX_FEATURES.every((name) => features.has(name));
  return offered && info.subgroupMinSize === info.subgroupMaxSize && [...info.subgroupMatrixConfigs].some(fits);
}

function encodePass(encoder, programs, descriptor) {
  const pass = encoder.beginComputePass(descriptor);
  for (const program of programs) {
    for (const { pipeline, group, grid } of program) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(grid[0], grid[1], grid[2]);
    }
  }
  pass.end();
}

/** Buffers and pipelines cross to Python as numbers, so that a whole program can cross as one JSON text. */
class Device {
  #device;
  #objects = new Map();
  #lastId = 0;
  #idleReadbacks;
  /** The first thing that went wrong. WebGPU reports late, so every read checks. */
  #failure = null;

  /** @param {GPUDevice} device */
  constructor(device, capabilities) {
    this.#device = device;
    this.capabilities = capabilities;
    this.#idleReadbacks = Array.from({ length: SMALL_READS_AT_ONCE }, () => this.#readback(SMALL_READ));
    device.lost.then(({ message }) => (this.#failure ??= `the GPU was lost (${message}); load the model again`));
    this.#watchErrors();
  }

  allocate(size) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.#keep(this.#device.createBuffer({ size, usage }));
  }

  free(buffer) {
    this.#objects.get(buffer).destroy();
    this.#objects.delete(buffer);
  }

  /** @param {Uint8Array} bytes */
  write(buffer, offset, bytes) {
    const target = this.#objects.get(buffer);
    const whole = bytes.length - (bytes.length % 4);
    this.#device.queue.writeBuffer(target, offset, bytes, 0, whole);
    if (whole < bytes.length) {
      const tail = new Uint8Array(4);
      tail.set(bytes.subarray(whole));
      this.#device.queue.writeBuffer(target, offset + whole, tail);
    }
  }

  copy(source, target, size) {
    this.#run([], [this.#objects.get(source), 0, this.#objects.get(target), 0, size]);
  }

  /** @param {Iterable<boolean>} writable */
  async compile(label, code, writable) {
    const entries = Array.from(writable, (writes, binding) => ({
      binding,
      visibility: GPUShaderStage.COMPUTE,
      buffer: { type: writes ? "storage" : "read-only-storage" },
    }));
    const layout = this.#device.createBindGroupLayout({ entries });
    // A shader that does not compile is reported below. Its error must not fail the device, which may run another.
    this.#device.pushErrorScope("validation");
    const module = this.#device.createShaderModule({ label, code });
    this.#device.popErrorScope().catch(() => null);
    try {
      const pipeline = await this.#device.createComputePipelineAsync({
        label,
        layout: this.#device.createPipelineLayout({ bindGroupLayouts: [layout] }),
        compute: { module, entryPoint: "main" },
      });
      return this.#keep({ pipeline, layout });
    } catch (error) {
      const problem = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
      const cause = problem ? `line ${problem.lineNum}: ${problem.message}` : error.message;
      throw new Error(this.#failure ?? `the shader ${label} did not compile (${cause})`);
    }
  }

  /** @param {string} dispatches JSON: a list of `[pipeline, buffers, grid]`. */
  link(dispatches) {
    return JSON.parse(dispatches).map(([id, buffers, grid]) => {
      const { pipeline, layout } = this.#objects.get(id);
      const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer: this.#objects.get(buffer) } }));
      return { pipeline, group: this.#device.createBindGroup({ layout, entries }), grid };
    });
  }

  submit(...programs) {
    this.#run(programs, null);
  }

  /** @returns {Promise<Uint8Array>} */
  async read(buffer, size, ...programs) {
    const readback = (size <= SMALL_READ && this.#idleReadbacks.pop()) || this.#readback(Math.max(size, SMALL_READ));
    this.#run(programs, [this.#objects.get(buffer), 0, readback, 0, size]);
    const mapped = readback.mapAsync(GPUMapMode.READ, 0, size);
    await Promise.all([
      this.#collectErrors(),
      mapped.catch(({ message }) => (this.#failure ??= `the GPU was lost (${message}); load the model again`)),
    ]);
    if (this.#failure) throw new Error(this.#failure);
    const bytes = new Uint8Array(readback.getMappedRange(0, size)).slice();
    readback.unmap();
    if (size <= SMALL_READ) this.#idleReadbacks.push(readback);
    else readback.destroy();
    return bytes;
  }

  /** @returns {Promise<number[]>} Each dispatch's seconds, by the GPU's clock. */
  async time(program) {
    const querySet = this.#device.createQuerySet({ type: "timestamp", count: 2 * program.length });
    const [size, usage] = [querySet.count * 8, GPUBufferUsage.QUERY_RESOLVE | GPUBufferUsage.COPY_SRC];
    const resolved = this.#keep(this.#device.createBuffer({ size, usage }));
    const encoder = this.#device.createCommandEncoder();
    program.forEach((dispatch, i) => {
      const timestampWrites = { querySet, beginningOfPassWriteIndex: 2 * i, endOfPassWriteIndex: 2 * i + 1 };
      encodePass(encoder, [[dispatch]], { timestampWrites });
    });
    encoder.resolveQuerySet(querySet, 0, querySet.count, this.#objects.get(resolved), 0);
    this.#device.queue.submit([encoder.finish()]);
    const nanoseconds = new BigInt64Array((await this.read(resolved, size)).buffer);
    this.free(resolved);
    querySet.destroy();
    return program.map((_, i) => Math.max(Number(nanoseconds[2 * i + 1] - nanoseconds[2 * i]), 0) * 1e-9);
  }

  close() {
    this.#device.destroy();
  }

  #keep(object) {
    this.#objects.set(++this.#lastId, object);
    return this.#lastId;
  }

  #readback(size) {
    return this.#device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  }

  #run(programs, thenCopy) {
    const encoder = this.#device.createCommandEncoder();
    encodePass(encoder, programs);
    if (thenCopy) encoder.copyBufferToBuffer(...thenCopy);
    this.#device.queue.submit([encoder.finish()]);
  }

  #watchErrors() {
    for (const filter of ["internal", "validation", "out-of-memory"]) this.#device.pushErrorScope(filter);
  }

  /** Collects the errors of all work since the last read. Otherwise failed work would read back as zeros. */
  async #collectErrors() {
    const scopes = Array.from({ length: 3 }, () => this.#device.popErrorScope().catch(() => null));
    this.#watchErrors();
    const [memory, validation, internal] = await Promise.all(scopes);
    const error = validation ?? internal;
    if (memory) this.#failure ??= "the GPU is out of memory; use a smaller model, quantization or context";
    if (error) this.#failure ??= `the GPU failed (${error.message}); load the model again`;
  }
}
