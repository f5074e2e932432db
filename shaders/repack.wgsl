// Rearranges the bits of ggml's blocks into planes. A thread makes one word of the plane `id.y`.
//
// A table says how each byte of a block's share of the plane is made. Its first entry is a constant. Each of the
// others names a byte of the block, a rotation and a mask, and all are joined by exclusive or.
# include "lib/conversion.wgsl"
{{ writes("out", "array<u32>") }}

fn stored_byte(at: u32) -> u32 { return extractBits(stored[at / 4u], at % 4u * 8u, 8u); }

fn plane_byte(plane: OutputPlane, index: u32) -> u32 {
    let in_row = index % plane.row_bytes;
    let block = row_start(index / plane.row_bytes) + in_row / plane.block_bytes * job.block_bytes;
    let entries = plane.table + in_row % plane.block_bytes * plane.entries;
    var result = job.data[entries];
    for (var i = 1u; i < plane.entries; i++) {
        let entry = job.data[entries + i];
        let doubled = stored_byte(block + (entry >> 16u)) * 0x101u;
        result ^= (doubled >> extractBits(entry, 8u, 3u)) & entry & 0xffu;
    }
    return result;
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let plane = job.planes[id.y];
    let size = job.rows * plane.row_bytes;
    if id.x * 4u >= size { return; }
    var word = 0u;
    for (var i = 0u; i < min(4u, size - id.x * 4u); i++) { word |= plane_byte(plane, id.x * 4u + i) << (i * 8u); }
    out[plane.start + id.x] = word;
}
