-- jobfit's part of job_submit.lua. Written by `jobfit install`, which overwrites it.
-- It runs under slurmctld's locks, so it makes one call, and none for a while to a service that has hung.
local client = dofile("@RIG@/hooks/jobfit_client.lua")
local PATIENCE_S = 5  -- with a service that makes progress: half of Slurm's default MessageTimeout
local FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 10
local MAX_ARGUMENTS = 256
local FIELDS = {
  "account", "admin_comment", "cpus_per_task", "cpus_per_tres", "features", "het_job_offset", "licenses", "mail_user",
  "max_nodes", "mem_per_tres", "min_cpus", "min_mem_per_cpu", "min_mem_per_node", "min_nodes", "name",
  "ntasks_per_node", "ntasks_per_tres", "num_tasks", "partition", "pn_min_cpus", "qos", "req_nodes", "req_switch",
  "requeue", "reservation", "shared", "sockets_per_node", "time_limit", "time_min", "tres_per_job", "tres_per_node",
  "tres_per_socket", "tres_per_task", "wckey", "work_dir",
}
local RECORD_FIELDS = {
  "account", "admin_comment", "cpus_per_tres", "features", "licenses", "mem_per_tres", "min_cpus", "min_mem_per_cpu",
  "min_mem_per_node", "min_nodes", "name", "partition", "pn_min_cpus", "qos", "time_limit", "tres_per_job",
  "tres_per_node", "tres_per_socket", "tres_per_task", "wckey", "work_dir",
}
local TEXT_FIELDS = {}
for name in string.gmatch([[account admin_comment cpus_per_tres features licenses mail_user mem_per_tres partition qos
  reservation tres_per_job tres_per_node tres_per_task wckey]], "%S+") do TEXT_FIELDS[name] = true end
local SHORT_FIELDS = {
  cpus_per_task = true, ntasks_per_node = true, ntasks_per_tres = true, pn_min_cpus = true, requeue = true,
  shared = true, sockets_per_node = true,
}
local NO_VAL16, NO_VAL = 65534, 4294967294
local logged_at, paused_at, pause_s, fault_suffix = 0

local function add_given(fields, prefix, source, names)
  for _, name in ipairs(names) do
    local value = source[name]
    if value ~= (SHORT_FIELDS[name] and NO_VAL16 or NO_VAL) then client.add(fields, prefix .. name, value) end
  end
end

local function describe(job_desc, part_list)
  local fields = {"op", "slurm", "sets_text", "1"}
  client.add(fields, "uid", job_desc.user_id)
  add_given(fields, "job.", job_desc, FIELDS)
  if not job_desc.account then client.add(fields, "job.default_account", job_desc.default_account) end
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

-- Nothing for an update that no rule could mind, such as a hold.
local function describe_update(job_desc, job_rec)
  local fields = {}
  add_given(fields, "new.", job_desc, FIELDS)
  if #fields == 0 then return nil end
  client.add(fields, "op", "slurm-update")
  client.add(fields, "uid", job_rec.user_id)
  client.add(fields, "state", job_rec.job_state % 256)
  client.add(fields, "batch", job_rec.script and "1")
  add_given(fields, "job.", job_rec, RECORD_FIELDS)
  client.add(fields, "job.reservation", job_rec.resv_name)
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

local function count_fault(kind)
  -- Anyone can write to that directory, so the name must be one that nobody can put a pipe under.
  local file = fault_suffix and io.open(client.faults .. "/" .. kind .. fault_suffix, "r+")
  if file then
    file:seek("end")
  else
    local random = assert(io.open("/dev/urandom", "rb"))
    fault_suffix = string.format("." .. string.rep("%02x", 8), random:read(8):byte(1, 8))
    random:close()
    file = assert(io.open(client.faults .. "/" .. kind .. fault_suffix, "a"))
  end
  file:write(".")
  file:close()
end

-- The reply, or an empty one. Only a service that takes the call and then fails is left alone, for longer each time:
-- one that is absent costs nothing to try, and one that is busy may be free for the next job.
local function consult(exchange)
  local now = require("socket").gettime()
  if paused_at and math.abs(now - paused_at) < pause_s then
    pcall(count_fault, "service-down")
    return {}
  end
  local answered, result = pcall(exchange)
  local failure = not answered and (type(result) == "table" and result or {why = "broken", text = tostring(result)})
  if failure and failure.why == "broken" then
    paused_at, pause_s = require("socket").gettime(), paused_at and math.min(2 * pause_s, LONGEST_PAUSE_S) or FIRST_PAUSE_S
    slurm.log_info("jobfit: jobs pass unchanged for %d s: %s", pause_s, failure.text)
  else
    paused_at = nil
    if failure and math.abs(now - logged_at) >= LONGEST_PAUSE_S then
      logged_at = now
      slurm.log_info("jobfit: a job passes unchanged: %s", failure.text)
    end
  end
  if failure then pcall(count_fault, failure.why == "busy" and "service-busy" or "service-down") end
  return failure and {} or result
end

local function reply_to(exchange)
  local reply = {}
  if not client.is_off() then
    local finished, result = pcall(consult, exchange)
    if finished then reply = result else pcall(count_fault, "hook-failed") end
  end
  if reply.notice and reply.notice ~= "" then slurm.log_user("%s", reply.notice) end
  return reply
end

local function submit(job_desc, part_list)
  local reply = reply_to(function()
    local answer = client.ask(describe(job_desc, part_list), 0.5, PATIENCE_S)
    if answer.status == "ok" then apply(job_desc, answer) end
    return answer
  end)
  if reply.status == "reject" then return slurm.ERROR end
  -- An unchanged job must not run under the tag of the job that submits it.
  if reply.status ~= "ok" then
    clear(job_desc, "JOBFIT_TAG", "JOBFIT_RESIZED", "JOBFIT_ASKED", "JOBFIT_CPUS", "JOBFIT_MEMORY_IS", "JOBFIT_RESTORE")
  end
  clear(job_desc, "JOBFIT_HINT", "SLURM_JOBFIT_HINT")
  return slurm.SUCCESS
end

-- Slurm lets only its operators and coordinators change another user's job, and the policy does not bind them.
local function modify(job_desc, job_rec, modify_uid)
  local fields = modify_uid == job_rec.user_id and describe_update(job_desc, job_rec)
  local reply = fields and reply_to(function() return client.ask(fields, 0.5, PATIENCE_S) end) or {}
  return reply.status == "reject" and slurm.ERROR or slurm.SUCCESS
end

local function guarded(hook)
  return function(...)
    local finished, result = pcall(hook, ...)
    return finished and result or slurm.SUCCESS
  end
end

return {submit = guarded(submit), modify = guarded(modify)}
