// A row's choice of one expert. With `k` choices a row, those of row `r` begin at `r * k`, the likeliest first.
struct Choice { expert: u32, probability: f32 }
const NO_EXPERT = 0xFFFFFFFFu;

# if tile_tokens is defined
// The choices of one expert that a workgroup of a product takes together.
struct Tile { expert: u32, count: u32, choices: array<u32, {{ tile_tokens }}> }
# endif
