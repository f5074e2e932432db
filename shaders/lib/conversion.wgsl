{# What both conversion kernels share: some rows as a model's file stores them, and where their planes go. #}
{{ OutputPlane_struct }}
{{ Job_struct }}
{{ reads("job", "Job") }}
{{ reads("stored", "array<u32>") }}

fn row_start(row: u32) -> u32 { return job.data[row]; }
