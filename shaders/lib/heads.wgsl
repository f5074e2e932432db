// The shape of an attention layer. A dispatch takes only the KV heads that share one buffer of the cache.
# include "lib/step.wgsl"

const WIDTH = {{ heads.width }}u;
const OCTETS = {{ heads.octets }}u;
const QUERY_HEADS = {{ heads.queries }}u;
const GROUP = {{ heads.group }}u;
const FIRST_KV_HEAD = {{ kv_heads.start }}u;
const KV_HEADS = {{ kv_heads | length }}u;
const QUERY_STRIDE = {{ heads.query_stride }}u;
const PROJECTED = {{ heads.projected }}u;

// An octet is eight channels of a head.
alias Octet = mat2x4f;

// With `near`, one dispatch takes only that many positions back, and another all that come before them.
fn first_visible(row: Row) -> u32 {
    # set window = near | default(heads.window)
    # if window
    return row.start + max(row.position + 1u, {{ window }}u) - {{ window }}u;
    # else
    return row.start;
    # endif
}
