-- Frees what a request holds and charges what it used. A repeat changes nothing while the entry is there.
-- ARGV: the id, an entry with what was used, and whether a budget counts it.
-- It gives 1 if it charged a request that it did not know, which a reload may have counted already.

-- Entries pile up while PostgreSQL is away. Past so many, charges are counted but not listed, and for a while
-- no reload may lower what is spent.
local MOST_ENTRIES, UNLISTED_FOR = 50000, 600000

local id, used = ARGV[4], to_entry(ARGV[5])
local is_counted = ARGV[6] == '1' and used[AMOUNT] + used[AMOUNT + 2] > 0
local entry = read_entry(id)
if entry and entry[SETTLED_AT] > 0 then
    return 0
end
if entry then
    release(id, entry)
end
for _, it in ipairs({ account(TENANT), account(used[KEY]) }) do
    if entry and it[TOKENS] > 0 then
        it[TOKENS + 1] = math.max(it[TOKENS + 1] + used[AMOUNT] - entry[INPUT], 0)
    end
    add(it, used, LOW, 1)
end
save_accounts()

if is_counted and redis.call('HLEN', ENTRIES) < MOST_ENTRIES then
    used[SETTLED_AT] = now
    write_entry(id, used)
else
    redis.call('HDEL', ENTRIES, id)
    if is_counted then
        redis.call('HSET', ACCOUNTS, '#unlisted_until', now + UNLISTED_FOR)
    end
end
return (is_counted and not entry) and 1 or 0
