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

-- `fields` holds names and values in turn. Raises an error unless a whole reply comes before `expires`.
function client.ask(fields, expires)
  local socket = require("socket")
  local unix = require("socket.unix")
  local connection = assert((type(unix) == "table" and unix.stream or unix)())
  local function step(method, argument)
    connection:settimeout(math.max(expires - socket.gettime(), 0), "t")
    local result, failure = connection[method](connection, argument)
    if not result then
      connection:close()
      error(SOCKET .. ": " .. tostring(failure), 0)
    end
    return result
  end
  local body = table.concat(fields, "\0")
  step("connect", SOCKET)
  step("send", string.format("%08d", #body) .. body)
  local length = tonumber(string.match(step("receive", 8), "^%d+$") or "0")
  local text = length > 0 and length <= MAX_REPLY and step("receive", length) or ""
  connection:close()

  local reply, name, start = {}, nil, 1
  while start <= #text + 1 do
    local stop = string.find(text, "\0", start, true) or #text + 1
    local part = string.sub(text, start, stop - 1)
    if name then reply[name], name = part, nil else name = part end
    start = stop + 1
  end
  if not ({ok = true, reject = true, pass = true, need = true})[reply.status or ""] then
    error(SOCKET .. ": " .. (reply.error or "no proper reply"), 0)
  end
  return reply
end

function client.expiry(share)
  return require("socket").gettime() + share * client.deadline
end

function client.add(fields, name, value)
  if type(value) == "number" then value = string.format("%.0f", value) end
  if type(value) == "string" and not string.find(value, "\0", 1, true) then
    fields[#fields + 1] = name
    fields[#fields + 1] = string.sub(value, 1, 256 * 1024)
  end
end

client.variables = {
  "JOBFIT_TAG", "JOBFIT_OPT_OUT", "JOBFIT_SIGNATURE", "JOBFIT_HINT", "JOBFIT_RESIZED", "JOBFIT_PROBE",
  "JOBFIT_ASKED", "JOBFIT_RERUN", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "NODE_OPTIONS",
}

return client
