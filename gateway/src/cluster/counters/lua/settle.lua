-- Frees what requests hold and charges what they used. A repeat changes nothing while the entry is there.
-- ARGV: one of the three kinds below, then each request's id and an entry with what it used.
-- It gives 1 if it charged a request that it did not know, which a reload may have counted already.

local UNBUDGETED, PERHAPS_REPEATED = 'unbudgeted', 'perhaps_repeated' -- or 'budgeted'

-- Entries pile up while PostgreSQL is away. Past so many, charges are counted but not listed, and for a while
-- no reload may lower what is spent.
local MOST_ENTRIES, UNLISTED_FOR = 50000, 600000

local kind, has_charged_unknown = ARGV[4], 0

local function settle(id, used, entry)
    local is_counted = kind ~= UNBUDGETED and used[AMOUNT] + used[AMOUNT + 2] > 0
    local is_waiting = not entry or entry[AMOUNT] == 0
    if entry then
        release(id, entry)
        for _, name in ipairs(names_in(entry)) do
            local it = account(name)
            if it[TOKENS] > 0 then
                it[TOKENS + 1] = math.max(it[TOKENS + 1] + used[AMOUNT] - entry[EXPECTED_TOKENS], 0)
            end
        end
    elseif is_counted then
        has_charged_unknown = 1
    end
    for _, name in ipairs(names_in(used)) do
        if is_waiting then
            stop_waiting(name, id)
        end
        add(account(name), used, LOW, 1)
    end
    if is_counted and redis.call('HLEN', ENTRIES) < MOST_ENTRIES then
        used[SETTLED_AT] = now
        write_entry(id, used)
    else
        redis.call('HDEL', ENTRIES, id)
        if is_counted then
            redis.call('HSET', ACCOUNTS, '#unlisted_until', now + UNLISTED_FOR)
        end
    end
end

for position = 5, #ARGV, 2 do
    local entry = read_entry(ARGV[position])
    local may_be_unlisted = kind == PERHAPS_REPEATED and now < unlisted_until
    if (entry and entry[SETTLED_AT] == 0) or (not entry and not may_be_unlisted) then
        settle(ARGV[position], to_entry(ARGV[position + 1]), entry)
    end
end
save_accounts()
return has_charged_unknown
