-- Deletes accounts that have nothing running, and either cannot be used again or have nothing to remember.
-- ARGV: each one's name, and whether its scope is gone.

for position = 4, #ARGV, 2 do
    local name, is_gone = ARGV[position], ARGV[position + 1] == '1'
    local it = account(name)
    if it[RUNNING] == 0 and is_gone and name == TENANT then
        redis.call('UNLINK', ACCOUNTS, ENTRIES, DEADLINES, END_USERS)
    elseif it[RUNNING] == 0 and (is_gone or (not it[ZONE] and has_full_rates(it))) then
        redis.call('HDEL', ACCOUNTS, name, OLDEST_WAITER .. name)
    end
end
return 0
