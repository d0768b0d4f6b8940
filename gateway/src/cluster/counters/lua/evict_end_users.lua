-- Deletes the accounts of end users who have left. One who comes back is read from the ledger again.
-- ARGV: for how long an account must have been unused; how many accounts are many; the same time while there are more;
-- and how many to look at.
-- It gives the number that it looked at.

-- The ledger and the entries together lack some charges.
if now < unlisted_until then
    return 0
end

local unused_for = redis.call('ZCARD', END_USERS) > tonumber(ARGV[5]) and ARGV[6] or ARGV[4]
local unused = redis.call('ZRANGEBYSCORE', END_USERS, '-inf', now - unused_for, 'LIMIT', 0, ARGV[7])
for _, name in ipairs(unused) do
    local it = account(name)
    if it[RUNNING] == 0 and has_full_rates(it) then
        redis.call('HDEL', ACCOUNTS, name, OLDEST_WAITER .. name)
        redis.call('ZREM', END_USERS, name)
    else
        redis.call('ZADD', END_USERS, now, name)
    end
end
return #unused
