-- Ends a reload. What an account has spent becomes what the ledger had, plus the entries that the ledger lacked.
-- ARGV: the lock's token; the zone, the start of each period, the latest that a day can have started, and whether all
-- other parts must be loaded again; the number of accounts; each one's name and what it has spent; then the ids of the
-- entries that the ledger had.
-- It gives 0 if the lock was lost, and then changes nothing.

-- An entry is left so long for the replica that shipped it to delete, or else waits so long to be shipped.
local SHIPPED_KEPT, UNSHIPPED_KEPT = 60000, 86400000

if lock_holder ~= ARGV[4] then
    return 0
end
redis.call('HDEL', ACCOUNTS, '#lock')

local calendar, count = doubles(ARGV[5]), tonumber(ARGV[6])
if calendar[7] == 1 then
    redis.call('HSET', ACCOUNTS, '#parts_changed_at', string.format('%.17g', now))
end
local in_ledger = {}
for position = 7 + 2 * count, #ARGV do
    in_ledger[ARGV[position]] = true
end

local fresh = {}
for position = 7, 6 + 2 * count, 2 do
    local it, spent = { 0, 0, 0, 0, 0, 0, calendar[1], now }, doubles(ARGV[position + 1])
    for period = 0, 3 do
        it[start_of(period)] = calendar[2 + period]
        for measure = 0, 2 do
            local at, from = sums_of(period, measure), 1 + 6 * period + 2 * measure
            it[at + HIGH], it[at + LOW], it[at + HELD] = spent[from], spent[from + 1], 0
        end
    end
    fresh[ARGV[position]] = it
end

local listed = redis.call('HGETALL', ENTRIES)
for position = 1, #listed, 2 do
    local id, entry = listed[position], to_entry(listed[position + 1])
    local is_running = entry[SETTLED_AT] == 0
    if is_running and in_ledger[id] then
        release(id, entry)
        redis.call('HDEL', ENTRIES, id)
    elseif not is_running and now - entry[SETTLED_AT] > (in_ledger[id] and SHIPPED_KEPT or UNSHIPPED_KEPT) then
        redis.call('HDEL', ENTRIES, id)
    elseif not in_ledger[id] then
        for _, name in ipairs(names_in(entry)) do
            local it = fresh[name]
            if it then
                add(it, entry, is_running and HELD or LOW, 1)
                it[RUNNING] = it[RUNNING] + (is_running and 1 or 0)
            end
        end
    end
end

local function keep_the_greater(it, old)
    for period = 0, 3 do
        for measure = 0, old[start_of(period)] == it[start_of(period)] and 2 or -1 do
            local at = sums_of(period, measure)
            if (old[at + HIGH] - it[at + HIGH]) * SPLIT + old[at + LOW] > it[at + LOW] then
                it[at + HIGH], it[at + LOW] = old[at + HIGH], old[at + LOW]
            end
        end
    end
end

for name, it in pairs(fresh) do
    local old = account(name)
    local is_alike = old[ZONE] == it[ZONE]
    -- A reload that began before midnight must not open that day again. But a day that has not come is left.
    if not (is_alike and old[start_of(0)] > it[start_of(0)] and old[start_of(0)] <= calendar[6]) then
        if is_alike and now < unlisted_until then
            keep_the_greater(it, old)
        end
        for at = REQUESTS, FILLED_AT do
            it[at] = old[at]
        end
        opened[name] = it
    end
end
save_accounts()
wake_waiters()
return 1
