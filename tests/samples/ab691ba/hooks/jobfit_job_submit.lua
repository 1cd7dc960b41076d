-- jobfit's part of job_submit.lua. Written by `jobfit install`, which overwrites it.
-- It runs under slurmctld's locks, so it makes one call with a short deadline, and after a failure none for a while.
local client = dofile("@RIG@/hooks/jobfit_client.lua")
local PAUSE_S = 10
local MAX_ARGUMENTS = 256
local FIELDS = {
  "account", "admin_comment", "cpus_per_task", "cpus_per_tres", "features", "het_job_offset", "licenses",
  "max_nodes", "mem_per_tres", "min_cpus", "min_mem_per_cpu", "min_mem_per_node", "min_nodes", "name",
  "ntasks_per_node", "ntasks_per_tres", "num_tasks", "partition", "pn_min_cpus", "req_nodes", "requeue",
  "shared", "time_limit", "time_min", "tres_per_job", "tres_per_node", "tres_per_task", "work_dir",
}
local TEXT_FIELDS = {admin_comment = true, mem_per_tres = true, tres_per_task = true}
local paused_at, fault_file

local function describe(job_desc, part_list)
  local fields = {"op", "slurm"}
  client.add(fields, "uid", job_desc.user_id)
  for _, name in ipairs(FIELDS) do
    client.add(fields, "job." .. name, job_desc[name])
  end
  for name, partition in pairs(job_desc.partition and {} or part_list or {}) do
    if partition.flag_default == 1 then client.add(fields, "job.default_partition", name) end
  end
  if job_desc.script then
    client.add(fields, "script", job_desc.script)
    local argv = job_desc.argv or {}
    for index = 1, math.min((job_desc.argc or 0) - 1, MAX_ARGUMENTS) do
      client.add(fields, "argument." .. index, argv[index])
    end
    for _, name in ipairs(client.variables) do
      client.add(fields, "env." .. name, job_desc.environment[name])
    end
  end
  return fields
end

local function apply(job_desc, reply)
  local changes, environment = {}, {}
  for name, value in pairs(reply) do
    local kind, key = string.match(name, "^(%a+)%.([%w_]+)$")
    if kind == "set" then
      changes[key] = TEXT_FIELDS[key] and value or assert(tonumber(value), "not a number")
    elseif kind == "env" and job_desc.script then
      environment[key] = value
    end
  end
  for name, value in pairs(environment) do job_desc.environment[name] = value end
  for name, value in pairs(changes) do job_desc[name] = value end
end

local function clear(job_desc, ...)
  for _, name in ipairs(job_desc.script and {...} or {}) do
    if job_desc.environment[name] then job_desc.environment[name] = "" end
  end
end

local function count_fault()
  -- Anyone can write to that directory, so the name must be one that nobody can put a pipe under.
  if not fault_file then
    local random = assert(io.open("/dev/urandom", "rb"))
    fault_file = client.faults .. "/service-down." .. string.format(string.rep("%02x", 8), random:read(8):byte(1, 8))
    random:close()
  end
  local file = assert(io.open(fault_file, "a"))
  file:write(".")
  file:close()
end

local function decide(job_desc, part_list)
  local reply = client.ask(describe(job_desc, part_list), client.expiry(0.5))
  if reply.status == "ok" then apply(job_desc, reply) end
  return reply
end

local function submit(job_desc, part_list)
  local reply = {}
  if not client.is_off() then
    local answered, result = false, nil
    if not paused_at or math.abs(os.time() - paused_at) >= PAUSE_S then
      answered, result = pcall(decide, job_desc, part_list)
      paused_at = not answered and os.time() or nil
      if not answered then slurm.log_info("jobfit: jobs pass unchanged for %d s: %s", PAUSE_S, tostring(result)) end
    end
    if answered then reply = result else pcall(count_fault) end
  end
  if reply.notice and reply.notice ~= "" then slurm.log_user("%s", reply.notice) end
  if reply.status == "reject" then return slurm.ERROR end
  -- An unchanged job must not run under the tag of the job that submits it.
  if reply.status ~= "ok" then clear(job_desc, "JOBFIT_TAG", "JOBFIT_RESIZED", "JOBFIT_ASKED") end
  clear(job_desc, "JOBFIT_HINT")
  return slurm.SUCCESS
end

return {
  submit = function(job_desc, part_list)
    local finished, result = pcall(submit, job_desc, part_list)
    return finished and result or slurm.SUCCESS
  end,
}
