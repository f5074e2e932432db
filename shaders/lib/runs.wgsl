// Sequences may lie far apart in the slots, so a tile of queries reads one run of adjoining sequences at a time.
// Returns the last row of the run that begins at `first`.
fn end_of_run(first: u32, last: u32) -> u32 {
    if step.rows[first].start == step.rows[last].start { return last; }
    var row = first;
    while row < last {
        let own = step.rows[row];
        let next = step.rows[row + 1u];
        if next.start != own.start && next.start != own.start + own.visible { break; }
        row++;
    }
    return row;
}
