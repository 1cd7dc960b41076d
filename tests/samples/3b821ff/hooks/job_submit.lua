-- For a site with no job_submit.lua of its own. Written by `jobfit install`, which overwrites it.
local loaded, jobfit = pcall(dofile, "@RIG@/hooks/jobfit_job_submit.lua")

function slurm_job_submit(job_desc, part_list, submit_uid)
  return loaded and jobfit.submit(job_desc, part_list) or slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  return loaded and jobfit.modify(job_desc, job_rec, modify_uid) or slurm.SUCCESS
end
