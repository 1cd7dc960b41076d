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
