-- For a site with no cli_filter.lua of its own. Written by `jobfit install`, which overwrites it.
local loaded, jobfit = pcall(dofile, "@RIG@/hooks/jobfit_cli_filter.lua")

function slurm_cli_setup_defaults(options, early)
  return slurm.SUCCESS
end

function slurm_cli_pre_submit(options, offset)
  return loaded and jobfit.pre_submit(options) or slurm.SUCCESS
end

function slurm_cli_post_submit(offset, job_id, step_id)
  return slurm.SUCCESS
end
