// Numbers the cache slots that a row reads under DASH as consecutive places: its chosen blocks, and then its window.
# include "lib/dash.wgsl"
{{ reads("read_set", "array<vec2f>") }}

const ROUTED = TOP_K * BLOCK;

struct Four { first: u32, seen: vec4<bool>, prior: f32 }

fn places(position: u32) -> u32 { return ROUTED + position + 1u - window_start(position) / 4u * 4u; }

// The four slots at `place`, a multiple of 4. Where a chosen block overlaps the window, only the window counts.
fn four_at(row: u32, place: u32) -> Four {
    let position = step.rows[row].position;
    let start = window_start(position);
    if place < ROUTED {
        let chosen = read_set[row * TOP_K + place / BLOCK];
        let first = u32(max(chosen.x, 0.0)) * BLOCK + place % BLOCK;
        let stop = select(0u, start, chosen.x >= 0.0);
        return Four(min(first, position / 4u * 4u), first + vec4u(0u, 1u, 2u, 3u) < vec4u(stop), chosen.y);
    }
    let slots = start / 4u * 4u + place - ROUTED + vec4u(0u, 1u, 2u, 3u);
    return Four(min(slots.x, position / 4u * 4u), (slots >= vec4u(start)) & (slots <= vec4u(position)), 0.0);
}
