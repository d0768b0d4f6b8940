-- What every script on one tenant's limits begins with. Numbers travel and rest as packed doubles.
--
-- KEYS: the epoch, then the tenant's
--   accounts:  a scope's name to its account, and the few notes that are read below. The name is '@' for the tenant,
--              a key's id, or a digest after '~' for an end user or after '+' for a model or a tag
--   entries:   a request's id to what it holds while it runs, and then to what it spent, until that is in PostgreSQL
--   deadlines: the ids of running requests, by the time at which their holds run out
--   end users: the names of their accounts, by the time at which each was last used
-- ARGV: the epoch that the caller has joined, the channel for news of released holds, the tenant; then a script's own.

local ACCOUNTS, ENTRIES, DEADLINES, END_USERS = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local TENANT, END_USER, MODEL_OR_TAG = '@', string.byte('~'), string.byte('+')

-- An account. Each rate has its limit, or 0, and after it how much of that is used.
local REQUESTS, TOKENS, FILLED_AT, RUNNING = 1, 3, 5, 6
-- The rest is there only once it has been read from the ledger: for each period its start, and then for each
-- measure (tokens, uncached tokens, cost) what is spent and held. A double is exact only up to 2^53, so what is
-- spent has two parts.
local ZONE, LOADED_AT = 7, 8
local HIGH, LOW, HELD, SPLIT = 0, 1, 2, 4294967296
local SHORT, LONG = '<dddddd', '<dddddddddddddddddddddddddddddddddddddddddddddddd'
local PERIOD_SIZE = 10
local function start_of(period) return 9 + PERIOD_SIZE * period end
local function sums_of(period, measure) return 10 + PERIOD_SIZE * period + 3 * measure end

-- An entry. The three measures follow AMOUNT, and last come the names of its accounts but the tenant's, with spaces
-- between.
local ENTRY = '<dddddd'
local SETTLED_AT, COUNTED_AT, EXPECTED_TOKENS, AMOUNT, SCOPES = 1, 2, 3, 4, 7

local epoch = redis.call('HMGET', KEYS[1], 'id', 'ready_at')
if epoch[1] ~= ARGV[1] then
    return redis.error_reply('EPOCH the counters have been lost')
end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local notes = redis.call('HMGET', ACCOUNTS, '#epoch', '#waiting', '#lock', '#unlisted_until', '#parts_changed_at')
if notes[1] ~= ARGV[1] then
    redis.call('UNLINK', ACCOUNTS, ENTRIES, DEADLINES, END_USERS)
    redis.call('HSET', ACCOUNTS, '#epoch', ARGV[1])
    notes = {}
end
local is_awaited, lock, unlisted_until = notes[2], notes[3], tonumber(notes[4]) or 0
local parts_changed_at = tonumber(notes[5]) or 0

local function doubles(packed)
    local numbers = { struct.unpack('<' .. string.rep('d', #packed / 8), packed) }
    numbers[#numbers] = nil
    return numbers
end

local opened = {}

local function account(name)
    if not opened[name] then
        local packed = redis.call('HGET', ACCOUNTS, name)
        opened[name] = packed and doubles(packed) or { 0, 0, 0, 0, now, 0 }
    end
    return opened[name]
end

-- It gives each as it is packed.
local function save_accounts()
    local fields, saved = {}, {}
    for name, it in pairs(opened) do
        saved[name] = struct.pack(it[ZONE] and LONG or SHORT, unpack(it))
        fields[#fields + 1] = name
        fields[#fields + 1] = saved[name]
        if string.byte(name) == END_USER then
            redis.call('ZADD', END_USERS, now, name)
        end
    end
    if #fields > 0 then
        redis.call('HSET', ACCOUNTS, unpack(fields))
    end
    return saved
end

local function to_entry(text)
    local entry = { struct.unpack(ENTRY, text) }
    entry[SCOPES] = string.sub(text, 49)
    return entry
end

local function read_entry(id)
    local text = redis.call('HGET', ENTRIES, id)
    return text and to_entry(text)
end

local function write_entry(id, entry)
    redis.call('HSET', ENTRIES, id, struct.pack(ENTRY, unpack(entry, 1, SCOPES - 1)) .. entry[SCOPES])
end

local function names_in(entry)
    local names = { TENANT }
    for name in string.gmatch(entry[SCOPES], '%S+') do
        names[#names + 1] = name
    end
    return names
end

local function has_full_rates(it)
    local minutes = (now - it[FILLED_AT]) / 60000
    local function is_full(rate)
        return it[rate] == 0 or it[rate + 1] <= minutes * it[rate]
    end
    return is_full(REQUESTS) and is_full(TOKENS)
end

-- Adds an entry's amounts to what is HELD or to the LOW part of what is spent, in the periods that it belongs to.
-- It runs six times a request, so it steps through the account with no calls.
local function add(it, entry, part, sign)
    local counted_at = entry[COUNTED_AT]
    local tokens, uncached, cost = sign * entry[AMOUNT], sign * entry[AMOUNT + 1], sign * entry[AMOUNT + 2]
    for start = start_of(0), #it, PERIOD_SIZE do
        if counted_at >= it[start] then
            local at = start + 1 + part
            it[at], it[at + 3], it[at + 6] = it[at] + tokens, it[at + 3] + uncached, it[at + 6] + cost
        end
    end
end

local function hold(id, entry, lease)
    for _, name in ipairs(names_in(entry)) do
        local it = account(name)
        it[RUNNING] = it[RUNNING] + 1
        add(it, entry, HELD, 1)
    end
    write_entry(id, entry)
    redis.call('ZADD', DEADLINES, now + lease, id)
end

local function wake_waiters()
    if is_awaited then
        is_awaited = false
        redis.call('HDEL', ACCOUNTS, '#waiting')
        redis.call('PUBLISH', ARGV[2], ARGV[3])
    end
end

-- An account's oldest waiter, of all replicas, is noted with the time until which the note stands. No younger request
-- goes before it. Ids sort by age.
local OLDEST_WAITER = '#oldest:'
local oldest_waiters = {}

local function oldest_waiter(name)
    if oldest_waiters[name] == nil then
        local note = redis.call('HGET', ACCOUNTS, OLDEST_WAITER .. name)
        local stands_until, id = string.match(note or '', '^(%d+):(.*)')
        if id and tonumber(stands_until) < now then
            redis.call('HDEL', ACCOUNTS, OLDEST_WAITER .. name)
            id = nil
        end
        oldest_waiters[name] = id or false
    end
    return oldest_waiters[name]
end

local function stop_waiting(name, id)
    if oldest_waiter(name) == id then
        redis.call('HDEL', ACCOUNTS, OLDEST_WAITER .. name)
        is_awaited = true
        wake_waiters()
    end
end

-- The entry itself is left for the caller to delete or replace.
local function release(id, entry)
    for _, name in ipairs(names_in(entry)) do
        local it = account(name)
        it[RUNNING] = math.max(it[RUNNING] - 1, 0)
        add(it, entry, HELD, -1)
    end
    redis.call('ZREM', DEADLINES, id)
    wake_waiters()
end

-- A lock is the time until which it stands, and its holder's token.
local locked_until, lock_holder = 0, nil
if lock then
    locked_until, lock_holder = string.match(lock, '^(%d+):(.*)')
end
local is_locked = tonumber(locked_until) > now
