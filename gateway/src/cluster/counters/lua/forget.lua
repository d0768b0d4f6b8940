-- Deletes the entries of requests whose receipts are in PostgreSQL. What they spent stays counted.
-- ARGV: their ids.
-- It gives the positions, from 0, of those that were never settled here; or nothing while a reload is under way,
-- since that may have read the ledger before they came.

if is_locked() then
    return false
elseif lock then
    redis.call('HDEL', ACCOUNTS, '#lock')
end

local unsettled = {}
for position = 4, #ARGV do
    local entry = read_entry(ARGV[position])
    if not entry or entry[SETTLED_AT] == 0 then
        unsettled[#unsettled + 1] = position - 4
    end
    if entry and entry[SETTLED_AT] == 0 then
        release(ARGV[position], entry)
    end
end
redis.call('HDEL', ENTRIES, unpack(ARGV, 4))
save_accounts()
return unsettled
