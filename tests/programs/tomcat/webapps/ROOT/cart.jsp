<%-- A client that keeps no cookie gets a new session each time. --%>
<% session.setAttribute("cart", new long[1000]); %>
