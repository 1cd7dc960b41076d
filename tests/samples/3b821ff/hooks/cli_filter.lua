-- For a site with no cli_filter.lua of its own. Written by `jobfit install`, which overwrites it.
-- It loads no other file, since a configless Slurm ships only this one.
local loaded, jobfit = pcall(function()
-- jobfit's part of cli_filter.lua. Written by `jobfit install`, which overwrites it.
-- It runs as the user. It reads the scripts that slurmctld cannot, and fits the steps of a resized job into it.
local client = (function()
-- The submit service's client, for both Lua hooks. Written by `jobfit install`, which overwrites it.
local client = {
  off = "@RIG@/state/off",
  faults = "@RIG@/state/faults",
  deadline = 30.0,
}
local SOCKET = "@RIG@/state/run/submit.sock"
local MAX_REPLY = 1024 * 1024

function client.is_off()
  local file = io.open(client.off)
  return file and file:close()
end

-- By how much deadlines stretch on a crowded machine, where a process is slow for no fault of its own.
local function crowding()
  local load, online = io.open("/proc/loadavg"), io.open("/sys/devices/system/cpu/online")
  local runnable = load and tonumber(string.match(load:read("*a") or "", "(%d+)/"))
  local last_cpu = online and tonumber(string.match(online:read("*a") or "", "(%d+)%s*$"))
  if load then load:close() end
  if online then online:close() end
  return math.max((runnable or 0) / ((last_cpu or 0) + 1) / 3, 1)
end

-- Raises a table: `why` is "absent", "busy" or "broken", and `text` is for the log.
local function fail(why, text)
  error({why = why, text = SOCKET .. ": " .. tostring(text)}, 0)
end

local function exchange(connection, body, silence, expires)
  local socket = require("socket")
  local progressed = false
  local function allow(seconds)
    connection:settimeout(math.max(math.min(seconds, expires - socket.gettime()), 0.001), "t")
  end
  local function receive(count)
    local began, stretch, text, failure, partial = socket.gettime(), 1, nil, nil, ""
    repeat
      allow(silence)
      text, failure, partial = connection:receive(count, partial)
      if failure == "timeout" then stretch = math.max(stretch, crowding()) end
    until failure ~= "timeout" or socket.gettime() >= math.min(began + silence * stretch - 0.01, expires)
    return text or fail(progressed and socket.gettime() >= expires - 0.01 and "busy" or "broken", failure)
  end
  allow(silence)
  local done, failure = connection:connect(SOCKET)
  if not done then fail("absent", failure) end
  allow(silence * (#body > 100000 and crowding() or 1))
  done, failure = connection:send(string.format("%08d", #body) .. body)
  if not done then fail("broken", failure) end
  local first = receive(1)
  while first == "." do  -- the service is busy, and makes progress
    progressed = true
    if socket.gettime() >= expires then fail("busy", "still busy") end
    first = receive(1)
  end
  local length = tonumber(string.match(first .. receive(7), "^%d+$") or "0")
  return length > 0 and length <= MAX_REPLY and receive(length) or ""
end

-- `fields` holds names and values in turn. It waits for `patience` seconds while the service shows progress, and
-- for `share` of the deadline for each sign of it.
function client.ask(fields, share, patience)
  local unix = require("socket.unix")
  local connection = assert((type(unix) == "table" and unix.stream or unix)())
  local silence = share * client.deadline
  local expires = require("socket").gettime() + math.max(patience, silence)
  local answered, text = pcall(exchange, connection, "waits\0" .. "1\0" .. table.concat(fields, "\0"), silence, expires)
  connection:close()
  if not answered then error(text, 0) end

  local reply, name, start = {}, nil, 1
  while start <= #text + 1 do
    local stop = string.find(text, "\0", start, true) or #text + 1
    local part = string.sub(text, start, stop - 1)
    if name then reply[name], name = part, nil else name = part end
    start = stop + 1
  end
  if not ({ok = true, reject = true, pass = true, need = true})[reply.status or ""] then
    fail(reply.status == "busy" and "busy" or "broken", reply.error or "no proper reply")
  end
  return reply
end

function client.expiry(share)
  return require("socket").gettime() + share * client.deadline * crowding()
end

-- Values are cut so that the whole request stays within the service's 1 MiB.
function client.add(fields, name, value)
  if type(value) == "number" then value = string.format("%.0f", value) end
  if type(value) == "string" and not string.find(value, "\0", 1, true) then
    value = string.sub(value, 1, (fields.bytes or 0) < 512 * 1024 and 256 * 1024 or 512)
    fields.bytes = (fields.bytes or 0) + #value
    fields[#fields + 1] = name
    fields[#fields + 1] = value
  end
end

client.variables = {
  "JOBFIT_TAG", "JOBFIT_OPT_OUT", "JOBFIT_SIGNATURE", "JOBFIT_PROBE", "JOBFIT_RERUN", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "NODE_OPTIONS",
  "JOBFIT_HINT", "JOBFIT_RESIZED", "JOBFIT_ASKED",
  "JOBFIT_MEMORY_IS", "JOBFIT_RESTORE", "SLURM_JOBFIT_HINT", "SLURM_TRES_PER_TASK",
  "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_CPUS_PER_GPU",
}

return client
end)()
local MIB = {K = 1 / 1024, M = 1, G = 1024, T = 1024 * 1024, [""] = 1}
local MAX_SCRIPT = 64 * 1024
local PATIENCE_S = 60  -- with a service that makes progress. Only this user waits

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

-- The sizes that the service is likely to need, so that one round trip will do. It asks for any that are missing.
local function guess_sizes(fields, text, argv, directory)
  local paths = {}
  text = string.gsub(string.sub(text, 1, 16 * 1024), "#[^\n]*", "") .. " " .. table.concat(argv, " ", 2)
  for word in string.gmatch(string.gsub(text, "%-o +%S+", ""), "[^%s\"'=<();|&]+") do
    if directory and #paths < 16 and string.find(word, "[./]") and not string.find(word, "[$>]") then
      paths[#paths + 1] = string.find(word, "^/") and word or string.gsub(directory, "/$", "") .. "/" .. word
    end
  end
  local listed = #paths > 0 and output_of('stat -L -c "%s %F %n" -- "$@"; echo end', paths, client.expiry(0.15)) or ""
  local sizes = {}
  for size, path in string.gmatch(listed, "(%d+) regular file ([^\n]+)") do sizes[path] = size end
  for _, path in ipairs(string.find(listed, "end\n$") and paths or {}) do
    client.add(fields, "size." .. path, sizes[path] or "0")
  end
end

-- The list of --export, with a value for each name in it that has one.
local function exports(options)
  local list = string.gsub(options.export or "", "[^,]+", function(name)
    return os.getenv(name) and name .. "=" .. os.getenv(name)
  end)
  return string.find(list, "=", 1, true) and list or nil
end

local function hint(options)
  local fields, argv = {"op", "slurm-hint", "reads_files", "1", "sizes_files", "1"}, options.argv or {}
  local script
  if options.wrap then
    client.add(fields, "wrap", options.wrap)
  elseif argv[1] and is_regular(argv[1]) then  -- sbatch has only just read it
    local file = assert(io.open(argv[1], "rb"))
    script = file:read(256 * 1024)
    client.add(fields, "script", script)
    file:close()
    for index = 2, math.min(#argv, 257) do client.add(fields, "argument." .. (index - 1), argv[index]) end
  end
  client.add(fields, "requeue", ({["requeue"] = "yes", ["no-requeue"] = "no"})[options.requeue or ""])
  client.add(fields, "job.work_dir", options.chdir)
  client.add(fields, "job.name", options["job-name"] or options.wrap and "wrap" or string.match(argv[1] or "", "[^/]*$"))
  for _, name in ipairs(client.variables) do client.add(fields, "env." .. name, os.getenv(name)) end
  client.add(fields, "env.exports", exports(options))
  guess_sizes(fields, options.wrap or script or "", argv, options.chdir)
  for _ = 1, 8 do
    local reply = client.ask(fields, 0.35, PATIENCE_S)
    local expires = client.expiry(0.35)
    if reply.append and (options["open-mode"] or "") == "" then
      options["open-mode"] = "append"
      if reply.empties then setenv("JOBFIT_APPENDS", (options.error or "") == "" and "1" or "2") end
    end
    if reply.status ~= "need" then return reply.hint or "" end
    if reply.path then
      client.add(fields, "file." .. reply.path, read_script(reply.path, expires))
    else
      client.add(fields, "input_bytes", total_size(reply.sizes, expires))
    end
  end
  return ""
end

-- Unless all is exported, Slurm passes on only the variables whose names start with SLURM_.
local function exports_all(options)
  local export = (options.export or "") ~= "" and options.export or options.type == "srun" and os.getenv("SLURM_EXPORT_ENV")
  return not export or string.find("," .. string.upper(export) .. ",", ",ALL,", 1, true)
end

local function submit(options)
  local name = exports_all(options) and "JOBFIT_HINT" or "SLURM_JOBFIT_HINT"
  local function tell(text)
    local terminal = require("posix.unistd").isatty(2) and "terminal" or ""
    local appends = string.sub(options["open-mode"] or "", 1, 1) == "a" and ",append" or ""
    local empties = os.getenv("JOBFIT_APPENDS") and ",empties" .. os.getenv("JOBFIT_APPENDS") or ""
    setenv(name, terminal .. appends .. empties .. ":" .. text)
  end
  setenv("JOBFIT_APPENDS", nil)  -- it may be that of a job which submits this one
  tell("")
  if not client.is_off() then tell(hint(options)) end
end

-- The share of its first reservation that a running job still has. The sidecar keeps a file for a job that the steward
-- lowers. Slurm refuses a step that starts in the middle of such a change, so this waits while one is under way.
local function share_left()
  local name = string.format("%d.%s", require("posix.unistd").getuid(), os.getenv("SLURM_JOB_ID"))
  while true do
    local file = io.open("@RIG@/state/run/following/" .. name)
    local first, present, settled_by = string.match(file and file:read("*a") or "", "^(%d+) (%d+) (%d+)")
    if file then file:close() end
    if not first then return 1, 1 end
    if os.time() >= tonumber(settled_by) then return tonumber(present), tonumber(first) end
    require("socket").sleep(0.5)
  end
end

-- A step gets the same share of the resized job as it asked of the original, so as many steps run at once.
local function fit_step(options)
  local asked, granted, cpus = string.match(os.getenv("JOBFIT_RESIZED") or "", "^(%d+):(%d+):(%d+)$")
  local present, first = share_left()
  setenv("JOBFIT_STEP", nil)
  asked, granted, cpus = tonumber(asked or "1") * first, tonumber(granted or "1") * present, tonumber(cpus or "0")
  if cpus > 0 and (tonumber(options["cpus-per-task"]) or 0) > cpus then
    options["cpus-per-task"] = string.format("%d", cpus)
  end
  for _, kind in ipairs({"mem", "mem-per-cpu", "mem-per-gpu"}) do
    local digits, unit = string.match(options[kind] or "", "^(%d+)([KMGT]?)$")
    local wanted = digits and math.ceil(tonumber(digits) * MIB[unit]) or 0
    if wanted > 0 and granted < asked then
      local share = math.max(math.floor(wanted * granted / asked), 1)
      options[kind] = string.format("%d", share)
      setenv("JOBFIT_STEP", string.format("%d:%d:%s", wanted, share, kind))
    end
  end
end

local function start_step(options)
  if os.getenv("SLURM_JOB_ID") ~= tostring(options.jobid) then return end
  fit_step(options)
  for _, name in ipairs(exports_all(options) and {} or {"TAG", "RESIZED", "STEP", "RESTORE"}) do
    setenv("SLURM_JOBFIT_" .. name, os.getenv("JOBFIT_" .. name))
  end
end

return {
  pre_submit = function(options)
    if options.type == "sbatch" then pcall(submit, options) end
    if options.type == "srun" then pcall(start_step, options) end
    return slurm.SUCCESS
  end,
}
end)

function slurm_cli_setup_defaults(options, early)
  return slurm.SUCCESS
end

function slurm_cli_pre_submit(options, offset)
  return loaded and jobfit.pre_submit(options) or slurm.SUCCESS
end

function slurm_cli_post_submit(offset, job_id, step_id)
  return slurm.SUCCESS
end
