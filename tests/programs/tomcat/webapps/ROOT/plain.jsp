<%@ page session="false" %>
<%= new long[20_000].length %>
