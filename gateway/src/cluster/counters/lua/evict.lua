-- Deletes accounts that have nothing running, and either cannot be used again or have nothing to remember.
-- ARGV: each one's name, and whether its key or tenant is gone.

local function is_full(it, rate)
    return it[rate + 1] <= (now - it[FILLED_AT]) / 60000 * it[rate] or it[rate] == 0
end

for position = 4, #ARGV, 2 do
    local name, is_gone = ARGV[position], ARGV[position + 1] == '1'
    local it = account(name)
    if it[RUNNING] == 0 and is_gone and name == TENANT then
        redis.call('UNLINK', ACCOUNTS, ENTRIES, DEADLINES)
    elseif it[RUNNING] == 0 and (is_gone or (not it[ZONE] and is_full(it, REQUESTS) and is_full(it, TOKENS))) then
        redis.call('HDEL', ACCOUNTS, name, OLDEST_WAITER .. name)
    end
end
return 0
