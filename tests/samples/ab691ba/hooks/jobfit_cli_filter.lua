-- jobfit's part of cli_filter.lua. Written by `jobfit install`, which overwrites it.
-- It runs as the user. It reads the scripts that slurmctld cannot, and fits the steps of a resized job into it.
local client = dofile("@RIG@/hooks/jobfit_client.lua")
local MIB = {K = 1 / 1024, M = 1, G = 1024, T = 1024 * 1024, [""] = 1}
local MAX_SCRIPT = 64 * 1024

local function setenv(name, value)
  require("posix.stdlib").setenv(name, value)
end

local function is_regular(path)
  local stat = require("posix.sys.stat")
  local status = stat.stat(path)
  return status and stat.S_ISREG(status.st_mode) ~= 0
end

-- In another process, which can be killed if a file's server hangs.
local function output_of(script, paths, expires)
  local seconds = expires - require("socket").gettime()
  assert(seconds > 0.01, "out of time")
  local words = {}
  for index, path in ipairs(paths) do words[index] = "'" .. string.gsub(path, "'", [['\'']]) .. "'" end
  local reader = io.popen(string.format(
    [[exec 2>/dev/null </dev/null; LC_ALL=C LD_LIBRARY_PATH= LD_PRELOAD= PATH=/usr/bin:/bin ]]
      .. [[exec timeout -s KILL %de-3 sh -c '%s' sh %s]],
    math.floor(seconds * 1000), script, table.concat(words, " ")))
  local text = reader:read("*a") or ""
  reader:close()
  return text
end

local function read_script(path, expires)
  local text = output_of('test -f "$1" && exec head -c ' .. MAX_SCRIPT .. ' "$1"', {path}, expires)
  return string.find(text, "\0", 1, true) and "" or text
end

-- It gets half of the time that is left, since a job is better off with no size than with no hint.
local function total_size(lines, expires)
  local paths, total = {}, 0
  for path in string.gmatch(lines, "[^\n]+") do paths[#paths + 1] = path end
  local text = output_of('stat -L -c "%s %F" -- "$@"; echo end', paths, (require("socket").gettime() + expires) / 2)
  for size in string.gmatch(text, "(%d+) regular file") do total = total + tonumber(size) end
  return string.find(text, "end\n$") and total or 0
end

local function hint(options)
  local fields, argv = {"op", "slurm-hint", "reads_files", "1", "sizes_files", "1"}, options.argv or {}
  if options.wrap then
    client.add(fields, "wrap", options.wrap)
  elseif argv[1] and is_regular(argv[1]) then  -- sbatch has only just read it
    local file = assert(io.open(argv[1], "rb"))
    client.add(fields, "script", file:read(256 * 1024))
    file:close()
    for index = 2, math.min(#argv, 257) do client.add(fields, "argument." .. (index - 1), argv[index]) end
  elseif options.requeue ~= "requeue" and not os.getenv("JOBFIT_RERUN") then
    return ""
  end
  client.add(fields, "requeue", options.requeue == "requeue" and "yes" or nil)
  client.add(fields, "job.work_dir", options.chdir)
  client.add(fields, "job.name", options["job-name"] or options.wrap and "wrap" or string.match(argv[1] or "", "[^/]*$"))
  for _, name in ipairs(client.variables) do client.add(fields, "env." .. name, os.getenv(name)) end
  local expires = client.expiry(0.35)
  for _ = 1, 8 do
    local reply = client.ask(fields, expires)
    if reply.append and (options["open-mode"] or "") == "" then options["open-mode"] = "append" end
    if reply.status ~= "need" then return reply.hint or "" end
    if reply.path then
      client.add(fields, "file." .. reply.path, read_script(reply.path, expires))
    else
      client.add(fields, "input_bytes", total_size(reply.sizes, expires))
    end
  end
  return ""
end

local function submit(options)
  local terminal = require("posix.unistd").isatty(2) and "terminal" or ""
  setenv("JOBFIT_HINT", terminal .. ":")
  if not client.is_off() then setenv("JOBFIT_HINT", terminal .. ":" .. hint(options)) end
end

-- A step gets the same share of the resized job as it asked of the original, so as many steps run at once.
local function fit_step(options)
  local asked, granted, cpus = string.match(os.getenv("JOBFIT_RESIZED") or "", "^(%d+):(%d+):(%d+)$")
  if not asked or os.getenv("SLURM_JOB_ID") ~= tostring(options.jobid) then return end
  asked, granted, cpus = tonumber(asked), tonumber(granted), tonumber(cpus)
  if cpus > 0 and (tonumber(options["cpus-per-task"]) or 0) > cpus then
    options["cpus-per-task"] = string.format("%d", cpus)
  end
  for _, kind in ipairs({"mem", "mem-per-cpu", "mem-per-gpu"}) do
    local digits, unit = string.match(options[kind] or "", "^(%d+)([KMGT]?)$")
    local wanted = digits and math.ceil(tonumber(digits) * MIB[unit]) or 0
    if wanted > 0 and granted < asked then
      local share = math.max(math.floor(wanted * granted / asked), 1)
      options[kind] = string.format("%d", share)
      setenv("JOBFIT_STEP", string.format("%d:%d", wanted, share))
    end
  end
end

return {
  pre_submit = function(options)
    if options.type == "sbatch" then pcall(submit, options) end
    if options.type == "srun" then pcall(fit_step, options) end
    return slurm.SUCCESS
  end,
}
